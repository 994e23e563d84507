from opkiln.bench._families import tokens


def test_tokens(check_benchmark):
    check_benchmark(tokens.tokens, "move_tokens_streamed", rows=1)
