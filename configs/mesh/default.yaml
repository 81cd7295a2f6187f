domain: null  # pieces along the first grid axes, such as 4 or [2,2], or auto; by default all the ranks that there are
data: 1  # pieces of the batch; auto, if the domain is auto too
ranks: null  # to start or to plan for, where the domain does not tell; by default one, and with auto one a GPU, or two
align: 1  # cuts fall on multiples of this, such as a patch size
speeds: null  # a number for each rank, such as [1,0.5]: quicker ranks get larger pieces

# What auto and explain take a device to be.
memory_gb: null  # that of the job's GPUs, or 80
link_gb_per_s: null  # of a rank to the network: 25
latency_us: null  # 10
tflops: null  # 100
ranks_per_node: null  # those of the job, or 8; but 1 if the network's link is set and a node's is not
node_link_gb_per_s: null  # within a node: 300
node_latency_us: null  # 2
