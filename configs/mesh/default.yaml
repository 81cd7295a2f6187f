domain: null  # pieces along the first grid axes, such as 4 or [2,2]; by default one, or all that torchrun started
data: 1  # pieces of the batch
