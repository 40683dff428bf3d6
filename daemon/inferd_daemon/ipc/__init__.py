"""What the daemon and its children share. Each child imports it, so keep its imports light."""
