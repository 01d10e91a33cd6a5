"""Takes the measurements that attnhub ships, and checks the dispatcher's targets against new ones."""
