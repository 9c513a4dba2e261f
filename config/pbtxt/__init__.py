"""Parses config.pbtxt, and explains its mistakes with a line, a column and a hint.

`parse` hands the text to protobuf's parser and converts the result to a plain dictionary, the
`Config`. `defaults` then fills in what Triton would show for the fields that were left out.

The other modules serve error messages. When the text does not parse, `mistakes` works out what its
author meant, with the help of `schema`. When a later check raises a `ConfigError` about a field,
`outline` finds that field in the text. `diagnostics` formats both kinds of error.

`triton_schemas` reads Triton's schemas from the installed tritonclient, for `schema` and for gRPC.

`parse`, `mistakes`, `schema` and `triton_schemas` import protobuf, so workers must not import them.
"""
