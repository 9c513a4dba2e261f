"""Ask the language model a question, and print its answer as it comes."""

import argparse

from openai import OpenAI


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--url", default="127.0.0.1:8000")
    parser.add_argument("--max-tokens", type=int, default=200)
    options = parser.parse_args()

    client = OpenAI(base_url=f"http://{options.url}/v1", api_key="unused")
    chunks = client.chat.completions.create(
        model="smollm",
        messages=[{"role": "user", "content": options.question}],
        max_tokens=options.max_tokens,
        temperature=0,
        stream=True,
    )
    for chunk in chunks:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
