def read_epilogue(field: str, value: str) -> str:
    return value
