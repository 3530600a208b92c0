"""Turn a graph whose quantizers are placeholder ops into standard QDQ."""
