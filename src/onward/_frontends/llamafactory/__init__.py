"""`onward vllm-infer`: the flags, data sets, templates and output of LLaMA-Factory 0.9.5."""
