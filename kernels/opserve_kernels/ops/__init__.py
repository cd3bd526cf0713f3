"""The kernel of each op: a lowering into steps, their actions, and the routines that they call."""
