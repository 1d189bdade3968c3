"""All that differs between the CPU and accelerators. No other package asks which device it is on.

Each trick here is for XLA's CPU back end, and stands beside the plain JAX that accelerators run.
"""
