"""What a run learns: how a batch is read, its loss, its scores and its predictions."""
