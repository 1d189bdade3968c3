"""What every layer shares: leaves and their selection, keys, data, argument checks, jaxprs."""
