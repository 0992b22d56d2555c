"""Rewrites of a step's ops. Each is a function from a Step to a Step, and knows no layer."""
