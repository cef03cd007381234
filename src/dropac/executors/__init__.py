"""Where runs are trained: in local processes, as populations on a GPU, or on a Ray cluster."""
