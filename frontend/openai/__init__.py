"""OpenAI's protocol, as tensors. `routes/openai.py` puts it on the HTTP port."""
