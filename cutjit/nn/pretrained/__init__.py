"""The way into transformers, which is imported only when one of its models is asked for or passed in."""
