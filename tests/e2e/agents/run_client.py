"""`run_client.py CLIENT PICTURE` prints the description of the picture, an agent's answer and its calls."""

import base64
import json
import sys
from functools import partial
from pathlib import Path
from typing import Literal

PICTURE = Path(sys.argv[2]).read_bytes()
BASE64 = base64.b64encode(PICTURE).decode()
URL = f"data:image/png;base64,{BASE64}"
ABOUT_PICTURE = "What color is the circle?"
ABOUT_WEATHER = "How is the weather in Paris?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHAT_TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]
CHAT_PICTURE = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": ABOUT_PICTURE}]
INPUT_PICTURE = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": ABOUT_PICTURE}]
cities = []


def get_weather(city: Literal["Paris"]) -> str:
    """Tells the weather in a city."""
    cities.append(city)
    return "sunny"


def user(content):
    return [{"role": "user", "content": content}]


def chat_loop(reply, vision, agent):
    history = user(ABOUT_WEATHER)
    message = reply(model=agent, messages=history, tools=CHAT_TOOLS)
    [call] = message.tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    history += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = reply(model=agent, messages=history, tools=CHAT_TOOLS)
    return reply(model=vision, messages=user(CHAT_PICTURE)).content, answer.content


def openai_chat():
    import openai

    def reply(**options):
        with openai.OpenAI().chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0].message

    return chat_loop(reply, "vision", "agent")


def litellm_with(provider):
    import litellm

    def reply(**options):
        return litellm.completion(**options).choices[0].message

    return chat_loop(reply, f"{provider}/vision", f"{provider}/agent")


def openai_responses():
    import openai

    def reply(**options):
        with openai.OpenAI().responses.stream(**options) as stream:
            return stream.get_final_response()

    tools = [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]
    history = user(ABOUT_WEATHER)
    history += reply(model="agent", input=history, tools=tools).output
    call = history[-1]
    result = get_weather(**json.loads(call.arguments))
    history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    answer = reply(model="agent", input=history, tools=tools)
    return reply(model="vision", input=user(INPUT_PICTURE)).output_text, answer.output_text


def anthropic_messages():
    import anthropic

    def reply(**options):
        with anthropic.Anthropic().messages.stream(max_tokens=1024, **options) as stream:
            return stream.get_final_message().content

    tools = [{"name": "get_weather", "input_schema": SCHEMA}]
    history = user(ABOUT_WEATHER)
    thinking, call = reply(model="agent", messages=history, tools=tools)
    history.append({"role": "assistant", "content": [thinking, call]})
    history += user([{"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}])
    [answer] = reply(model="agent", messages=history, tools=tools)
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    [description] = reply(model="vision", messages=user([picture, CHAT_PICTURE[1]]))
    return description.text, answer.text


def openai_agents():
    from agents import Agent, Runner, function_tool

    description = Runner.run_sync(Agent("Viewer", model="vision"), user(INPUT_PICTURE))
    answer = Runner.run_sync(
        Agent("Helper", model="agent", tools=[function_tool(get_weather)]), ABOUT_WEATHER
    )
    return description.final_output, answer.final_output


def pydantic_ai_with(provider):
    from pydantic_ai import Agent, BinaryContent

    picture = BinaryContent(PICTURE, media_type="image/png")
    description = Agent(f"{provider}:vision").run_sync([picture, ABOUT_PICTURE])
    answer = Agent(f"{provider}:agent", tools=[get_weather]).run_sync(ABOUT_WEATHER)
    return description.output, answer.output


def langchain_with(**options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    weather = tool(get_weather)
    agent = ChatOpenAI(model="agent", **options).bind_tools([weather])
    history = user(ABOUT_WEATHER)
    message = agent.invoke(history)
    answer = agent.invoke([*history, message, *map(weather.invoke, message.tool_calls)])
    return ChatOpenAI(model="vision", **options).invoke(user(CHAT_PICTURE)).text, answer.text


CLIENTS = {
    "openai_chat": openai_chat,
    "openai_responses": openai_responses,
    "anthropic_messages": anthropic_messages,
    "openai_agents": openai_agents,
    "pydantic_ai_chat": partial(pydantic_ai_with, "openai-chat"),
    "pydantic_ai_responses": partial(pydantic_ai_with, "openai-responses"),
    "pydantic_ai_messages": partial(pydantic_ai_with, "anthropic"),
    "langchain_chat": langchain_with,
    "langchain_responses": partial(langchain_with, use_responses_api=True),
    "litellm_chat": partial(litellm_with, "openai"),
    "litellm_messages": partial(litellm_with, "anthropic"),
}

if __name__ == "__main__":
    print(json.dumps([*CLIENTS[sys.argv[1]](), cities]))
