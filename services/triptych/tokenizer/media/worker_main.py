"""The main module of a `workers` subprocess. It is apart so that no pickle names `__main__`."""

from triptych.tokenizer.media.workers import serve_job

if __name__ == "__main__":
    serve_job()
