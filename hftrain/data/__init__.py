"""From users' files to examples.

sources, files, tables, json_files, decoding  bytes to rows, as written; no torch, transformers or datasets
shapes, messages, records                     rows to the one Record shape
template, tokens, encoder, sft                records to ids and labels
prepare, cache, mixing, stream, summary       the data set that a run trains on
"""
