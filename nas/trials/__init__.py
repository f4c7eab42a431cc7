"""One trial, the halving that advances the best, the ledger of their outcomes, and the executors that run them."""
