"""Training, evaluation and the experiments of the WCL and SimCLR papers, behind the `wcl` command."""
