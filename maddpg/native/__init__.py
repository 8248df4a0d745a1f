"""A small compiler from a function of CPU tensors with fixed shapes to native code.

An update is hundreds of operations on tensors so small that calling each costs more than its
arithmetic. torch.compile takes up to a minute over one, leaves products to a library that ignores
AVX-512 on AMD, and holds Python's lock as it runs. In order, the stages here are:

- tracing.py records the operations, which lowering.py turns into the steps of graph.py;
- fusion.py merges loops, and codegen.py writes each in C;
- library.py builds and keeps them, with runtime.c's matrix product;
- program.py lays out memory and lists the calls, and stream.py makes them, on either core.
"""
