# A folder of documents of any length becomes one row for each person named in them:
#   batchrun run jobs/people.yaml --model ollama/qwen3 -o people.csv
# The chunks are small enough for any model. With a large context, 8000 or more makes fewer calls.
input: {path: ../sample_data/minutes}
task:
  steps:
    - name: parts
      for_each: text|chunks(2000)
      prompt: |
        List the people named in this text, each with their role. If there are none, give an empty list.

        {{ item }}
      output: {people: [{person: string, role: string}]}
results: {explode: people}
