"""`warmroute doctor`: what each worker lacks, and the vLLM flags that supply it."""
