"""Turns text into a data set of tokens. `source.open_texts` is the entry point.

`reading` and `tables` give a file's records, `samples` and `chats` say which parts of each are
scored, `encoding` tokenizes those, and `store` keeps the result in the data cache. Only a child
process loads the tokenizer. During a run, `batches` chooses which texts go together, and `loader`
reads them into a step.
"""
