"""What the tests share: a throwaway machine, transcript builders, the real clients and mock servers."""
