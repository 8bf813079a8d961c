# One model on two servers. The faster gets more rows, and one that dies drops out until it is back.
#   batchrun run jobs/pool.yaml --model vllm/MODEL
input:
  path: ../sample_data/tickets.csv
  key: ticket_id
task:
  prompt: "Sum this message up in one line: {{ text }}"
  endpoints:
    - {base_url: "http://localhost:8000/v1"}
    - {base_url: "http://localhost:8001/v1", concurrency: 4}
