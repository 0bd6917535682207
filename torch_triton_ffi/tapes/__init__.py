"""Derives the backward of a plain function, for `tff.launcher`.

Such a function may mix torch's ops, custom ops and `autograd.Function`s. In eager mode each of
those makes a node. Here the whole function gets one forward plan, one C++ node and one backward
plan. A tape is what links them: the list of the function's differentiable calls, without any data.

1. The first call runs in eager mode, and seen_graph.py notes the graph that autograd has built.
2. The trace runs with autograd on, so torch itself decides what each op saves. recorder.py notes
   each call and each saved tensor, and checks its graph against the real one.
3. assembly.py turns those notes into a tape (tape.py), and into the header (header.py) from which
   C++ makes the node. The forward's plan returns the saved tensors.
4. The node is csrc/torch/autograd/tape_node.h. Its backward is the host function in replay.py.
   That builds eager mode's graph again from the tape, on tensors that have no memory, and has
   autograd run the graph on the real saved tensors. It is traced and planned as any host function.

Results that depend on different calls get separate nodes and tapes: see pieces.py.

So every derivative formula is torch's own or the user's, and a second derivative needs no more
than running the replay as Python. function_nodes.py has the nodes that stand for a Function's.
"""
