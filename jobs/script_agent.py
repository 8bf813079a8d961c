"""An ordinary agent on the openai SDK. It prints its answer to a question."""

import json
import os
import sys

from openai import OpenAI
from shop import find_order

model, question = os.environ["BATCHRUN_MODEL"], sys.argv[-1]
client = OpenAI()
parameters = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
tools = [{"type": "function", "function": {"name": "find_order", "parameters": parameters}}]
messages = [
    {"role": "system", "content": "You answer customers of a small shop."},
    {"role": "user", "content": question},
]

while True:
    said = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
    if not said.tool_calls:
        break
    messages.append(said.to_dict())
    for call in said.tool_calls:
        try:
            found = json.dumps(find_order(**json.loads(call.function.arguments)))
        except Exception as error:
            found = f"Error: {error}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": found})
print(said.content)
