# A vector for each ticket. Many rows go in one request.
#   ollama pull all-minilm
#   batchrun run jobs/vectors.yaml -o vectors.parquet
input:
  path: ../sample_data/tickets.csv
  key: ticket_id
task:
  embed: "{{ text }}"
  model: ollama/all-minilm
