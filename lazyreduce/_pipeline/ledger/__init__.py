"""Which gradients are synced, and how: the one answer, for all entry points.

It goes by facts about each parameter: which object its `.grad` is, whether backward has added to
it, and whether it held only zeros at that moment. It keeps entries only for the parameters of a
`Reader`, so a program that just calls `sync` for a mean has nothing attached.
"""
