"""Pydantic AI runs the conversation; batchrun paces, prices and stores its model calls."""

from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from shop import find_order

agent = Agent(instructions="You answer customers of a small shop.", tools=[find_order])


async def answer(row, ctx):
    async with AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key) as client:
        model = OpenAIChatModel(ctx.model, provider=OpenAIProvider(openai_client=client))
        reply = (await agent.run(row["text"], model=model)).output
    return {"subject": await ctx.ask(f"Write a subject line for this reply: {reply}"), "reply": reply}
