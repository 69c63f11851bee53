"""Fits a request's JSON Schemas to what llguidance can enforce, and finds the keywords that it cannot.

`preparer` runs in the tokenizer. It sends any schema that is not plain to the subprocess `worker`, which
rewrites it with `rewriter`. Only that subprocess calls llguidance's compiler, which a schema can crash.
"""
