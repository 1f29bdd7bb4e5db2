"""A fleet in simulated time, sized by the real rule. It needs no site."""
