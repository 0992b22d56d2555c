"""The matrix product.

Planning   schedule.py fills in parameters.py, from loops.py and blocking.py; dot_schedule.py is
           for low precision, and slicing.py for budgets
Loops      kernel.py, around the method that task.py describes; lookahead.py prefetches
Results    finishing.py, or for the commonest epilogues shortcut.py
float32    float32.py chooses among the strategies that block.py describes; tile.py multiplies
bfloat16   bfloat16.py, which packs with pairs.py; dot_tiles.py multiplies, with dots.py
int8       int8.py; it too multiplies with dot_tiles.py
"""
