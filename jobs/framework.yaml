# Another framework's agent as a Python task. It needs `pip install 'pydantic-ai-slim[openai]'`:
#   batchrun run jobs/framework.yaml --model ollama/qwen3
input: {path: ../sample_data/tickets.csv, key: ticket_id, skip_if: not text}
task:
  python: framework.py:answer
  timeout: 5m
