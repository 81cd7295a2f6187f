domain: null
data: 1
ranks: null
align: 1
speeds: null

memory_gb: null
link_gb_per_s: null
latency_us: null
tflops: null
ranks_per_node: null
node_link_gb_per_s: null
node_latency_us: null
