"""Model files. A reader only translates one into the steps that a pipeline has."""
