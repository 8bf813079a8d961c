"""Pydantic AI runs the conversation; batchrun adds the checkpoint, the error policy and the failure file."""

import os

from pydantic_ai import Agent
from shop import find_order

agent = Agent(
    os.environ["AGENT_MODEL"], instructions="You answer customers of a small shop.", tools=[find_order]
)


async def ask(question):
    return (await agent.run(question)).output


async def answer(row, ctx):
    # Each step is paid for once: if the second fails, a retry starts there.
    reply = await ctx.step("reply", ask, row["text"])
    subject = await ctx.step("subject", ask, f"Write a subject line for this reply: {reply}")
    return {"subject": subject, "reply": reply}
