"""Config sync: keeps a process's config current, and restores the history to an emptied or rewound store."""
