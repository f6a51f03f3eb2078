"""The indices that compare two labelings."""
