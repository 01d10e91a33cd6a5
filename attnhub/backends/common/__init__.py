"""Host code that the backends share. Like them, it uses only `attnhub.plugin`."""
