"""Runs under .venv-vllm, started by ../test_vllm.py. No file is named test_*, so .venv never collects one."""
