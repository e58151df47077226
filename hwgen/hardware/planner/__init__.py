"""The planner: which engines a network becomes, how parallel each is, and what that costs."""
