"""What the families that go through CUTLASS's `CollectiveBuilder` share."""
