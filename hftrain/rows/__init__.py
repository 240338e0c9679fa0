"""From a row to a `Record`: which column plays which part, and what is left over. Nothing here imports torch.

A row's parts are its prompt, completion, label and so on. The items of a message's content are "content parts".
To "leave" a value is to count it as unused, so that it is reported and not dropped in silence.
"""
