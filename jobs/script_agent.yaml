# A script on the openai SDK, unchanged. Naming a model sends its calls through batchrun, which paces,
# prices and replays them. It needs `pip install openai`:
#   batchrun run jobs/script_agent.yaml --model ollama/qwen3    # or openai/MODEL with --set limits.max_cost=1
input: {path: ../sample_data/tickets.csv, key: ticket_id, skip_if: not text}
task:
  command: [python, script_agent.py, --, "{{ text }}"]
  timeout: 5m
