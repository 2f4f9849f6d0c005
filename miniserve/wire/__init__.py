"""How processes talk: authenticated links, the messages and frames on them, and a mailbox."""
