"""The station database's schema."""

# Versions 1 and 2 were never released, and cannot be opened.
FIRST_SCHEMA_VERSION = 3
FIRST_CHECKSUM_VERSION = 4

_INITIAL_SCHEMA = """
    CREATE TABLE sweeps (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        -- An ISO date; or, with the prefix ~, one day of a boot whose time is unknown.
        night TEXT NOT NULL,
        started_s REAL NOT NULL,
        clock TEXT NOT NULL,
        boot_id TEXT NOT NULL,
        started_uptime_s REAL NOT NULL,
        duration_s REAL NOT NULL,
        stops_planned INTEGER NOT NULL,
        stops_observed INTEGER NOT NULL,
        imaged_share REAL NOT NULL,
        cause_code TEXT,
        cause_text TEXT,
        model TEXT NOT NULL,
        runtime TEXT NOT NULL,
        lamp_s REAL,
        rain_s REAL,
        piled_up INTEGER NOT NULL,
        obscured INTEGER NOT NULL,
        geometry TEXT,
        recounted_by TEXT,
        -- Incremented when an insect is added to the sweep, or the sweep is recounted.
        edition INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX sweeps_by_night ON sweeps (night, started_s);
    CREATE INDEX sweeps_by_boot ON sweeps (boot_id, clock);

    -- This table is nearly all of the file, so its key is short. `number` is the index in the sweep.
    CREATE TABLE insects (
        sweep INTEGER NOT NULL REFERENCES sweeps,
        number INTEGER NOT NULL,
        x_mm REAL NOT NULL,
        z_mm REAL NOT NULL,
        label TEXT NOT NULL,
        score REAL NOT NULL,
        frame INTEGER,
        left_px INTEGER,
        top_px INTEGER,
        right_px INTEGER,
        bottom_px INTEGER,
        marked INTEGER NOT NULL DEFAULT 0,
        recounted_label TEXT,
        recounted_score REAL,
        PRIMARY KEY (sweep, number)
    ) WITHOUT ROWID;

    CREATE TABLE frames (
        sweep_id TEXT NOT NULL REFERENCES sweeps (id),
        number INTEGER NOT NULL,
        x_mm REAL NOT NULL,
        z_mm REAL NOT NULL,
        picture TEXT,
        PRIMARY KEY (sweep_id, number)
    ) WITHOUT ROWID;

    -- In rowid order, the last annotation wins. `label` is NULL for a false positive, ? if uncertain,
    -- and empty if withdrawn.
    CREATE TABLE corrections (
        sweep INTEGER NOT NULL REFERENCES sweeps,
        number INTEGER NOT NULL,
        label TEXT,
        until_s REAL,
        UNIQUE (sweep, number)
    );

    -- Crops of reviewed insects, which are kept after their frames are deleted.
    CREATE TABLE crops (key INTEGER PRIMARY KEY, px_per_mm REAL NOT NULL, jpeg BLOB NOT NULL);
    CREATE TABLE labels (name TEXT PRIMARY KEY, "group" TEXT NOT NULL);

    -- `sweep` is any sweep of the audited night. `confusion` is NULL until the audit is complete.
    CREATE TABLE audits (
        id TEXT PRIMARY KEY,
        sweep INTEGER NOT NULL REFERENCES sweeps,
        model TEXT NOT NULL,
        sweeps INTEGER NOT NULL,
        strata TEXT NOT NULL,
        drawn TEXT NOT NULL,
        confusion TEXT
    );

    CREATE TABLE models (id TEXT PRIMARY KEY, facts TEXT NOT NULL);

    CREATE TABLE boots (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        uptime_s REAL NOT NULL,
        system_epoch_s REAL NOT NULL,
        source TEXT NOT NULL,
        epoch_s REAL NOT NULL
    );

    -- `plate` is the tracker state after the last sweep of the night.
    CREATE TABLE nights (
        night TEXT PRIMARY KEY,
        status TEXT NOT NULL,
        plan TEXT NOT NULL,
        message TEXT,
        plate BLOB
    );

    CREATE TABLE alerts (
        id TEXT PRIMARY KEY,
        code TEXT NOT NULL,
        subject TEXT,
        night TEXT,
        sweep_id TEXT,
        open INTEGER NOT NULL,
        message TEXT NOT NULL
    );
    CREATE INDEX alerts_by_code ON alerts (open, code, night);

    CREATE TABLE outbox (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        topic TEXT NOT NULL,
        payload TEXT NOT NULL,
        id TEXT NOT NULL DEFAULT '',
        urgent INTEGER NOT NULL DEFAULT 0
    );
    CREATE UNIQUE INDEX outbox_by_id ON outbox (id);
    CREATE INDEX outbox_in_order ON outbox (urgent DESC, number);

    CREATE TABLE commands (id TEXT PRIMARY KEY, expires_s REAL NOT NULL);

    -- Key-value state. Values are JSON.
    CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
"""

_VERSION_4 = """
    -- The sum of the CRC-32 of a table's rows: of those with one `key` in a large table, and otherwise all.
    CREATE TABLE checksums (
        table_name TEXT NOT NULL,
        key NOT NULL,
        total INTEGER NOT NULL,
        PRIMARY KEY (table_name, key)
    ) WITHOUT ROWID;

    -- The outcome of each review from the office.
    CREATE TABLE office_reviews (id TEXT PRIMARY KEY, outcome TEXT NOT NULL) WITHOUT ROWID;

    -- Each dated file of a directory station, as it was last read. `error` is NULL if it was counted.
    CREATE TABLE source_files (
        path TEXT NOT NULL,
        captured_s REAL NOT NULL,
        night TEXT NOT NULL,
        size INTEGER NOT NULL,
        modified_ns INTEGER NOT NULL,
        error TEXT,
        PRIMARY KEY (path, captured_s)
    ) WITHOUT ROWID;
    CREATE INDEX source_files_with_error ON source_files (night) WHERE error NOT NULL;

    -- For a manual observation of an insect that was observed before: the key of its first observation.
    ALTER TABLE corrections ADD COLUMN origin INTEGER;
    CREATE INDEX corrections_by_origin ON corrections (origin) WHERE origin NOT NULL;

    -- Version 3 stored a manual observation's withdrawal on its insect's first observation, if it had
    -- an earlier one. That is a later withdrawal in an earlier sweep, within the tracker's match radius.
    UPDATE corrections SET label = '' WHERE rowid IN (
        SELECT added.rowid FROM corrections AS added
        CROSS JOIN insects AS manual
            ON (manual.sweep, manual.number) = (added.sweep, added.number) AND manual.marked
        CROSS JOIN corrections AS withdrawal
            ON withdrawal.label = '' AND withdrawal.rowid > added.rowid AND withdrawal.sweep < added.sweep
        CROSS JOIN insects AS earlier
            ON (earlier.sweep, earlier.number) = (withdrawal.sweep, withdrawal.number)
        WHERE (earlier.x_mm - manual.x_mm) * (earlier.x_mm - manual.x_mm)
            + (earlier.z_mm - manual.z_mm) * (earlier.z_mm - manual.z_mm) <= 4
    );
"""

# Append only. The first script creates FIRST_SCHEMA_VERSION, and each later one increments the version.
MIGRATIONS = [_INITIAL_SCHEMA, _VERSION_4]
SCHEMA_VERSION = FIRST_SCHEMA_VERSION + len(MIGRATIONS) - 1
