"""Reads an invoice's fields from a PDF into a typed object. The schema binds every token of the answer.

triptych serve HuggingFaceTB/SmolVLM-256M-Instruct
python examples/pdf_fields.py invoice.pdf

So small a model often misreads. Serve a larger one for real documents.
"""

import argparse
import base64
from pathlib import Path
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Invoice(BaseModel):
    customer: str = Field(max_length=60)
    total: float = Field(ge=0, le=10**9, multiple_of=0.01)
    currency: Literal["EUR", "USD", "GBP"]


parser = argparse.ArgumentParser(description="Reads an invoice's fields from a PDF.")
parser.add_argument("pdf", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
arguments = parser.parse_args()

file = {"file_data": base64.b64encode(arguments.pdf.read_bytes()).decode(), "detail": "low"}
question = "Give this invoice's customer, total and currency as JSON."
completion = OpenAI(base_url=arguments.base_url, api_key="unused").chat.completions.parse(
    model=arguments.model,
    messages=[
        {"role": "user", "content": [{"type": "file", "file": file}, {"type": "text", "text": question}]}
    ],
    response_format=Invoice,
    temperature=0,
)
print(repr(completion.choices[0].message.parsed))
