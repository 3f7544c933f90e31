"""The resources and the cost model of the Hopper FP4 family."""
