"""One tensor-product grid on which many data sets are integrated."""
