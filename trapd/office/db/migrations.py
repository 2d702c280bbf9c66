"""The schema of the office's database."""

# Append only: existing databases have already run the earlier scripts.
MIGRATIONS = [
    """
    -- Times are by the office's clock. `heard_s`: the last live message. `run`: the current instance id.
    -- `twin_seen_s`: the last sign of a duplicate station id. `asked_s`: the last resend request.
    CREATE TABLE stations (
        station TEXT PRIMARY KEY,
        heard_s REAL NOT NULL,
        online INTEGER,
        health TEXT,
        run TEXT,
        twin_seen_s REAL,
        asked_s REAL NOT NULL DEFAULT 0
    );
    -- Each instance of a station's daemon, with the time in its latest message.
    CREATE TABLE runs (station TEXT, run TEXT, time_s REAL NOT NULL, PRIMARY KEY (station, run));
    -- The fields that season reports use, separate from the full messages so that a season loads quickly.
    CREATE TABLE nights (
        station TEXT,
        night TEXT,
        revision INTEGER NOT NULL,
        status TEXT NOT NULL,
        counts TEXT NOT NULL,
        beyond_doubt TEXT NOT NULL,
        PRIMARY KEY (station, night)
    ) WITHOUT ROWID;
    CREATE TABLE night_messages (station TEXT, night TEXT, message TEXT, PRIMARY KEY (station, night));
    -- One row for each alert, with the messages that raised and cleared it.
    CREATE TABLE alerts (
        station TEXT,
        alert TEXT,
        code TEXT NOT NULL,
        night TEXT,
        raised TEXT,
        cleared TEXT,
        PRIMARY KEY (station, alert)
    );
    CREATE INDEX open_alerts ON alerts (code, station) WHERE cleared IS NULL;
    -- The notification queue: alert messages that are not yet delivered.
    CREATE TABLE notices (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        recipient TEXT NOT NULL,
        made_s REAL NOT NULL,
        message TEXT NOT NULL
    );
    CREATE INDEX notices_by_recipient ON notices (recipient);
    -- Key-value state.
    CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    """,
    """
    -- `received_revision`: the highest from the station's current database, whether or not it was kept.
    ALTER TABLE nights ADD COLUMN received_revision INTEGER;
    UPDATE nights SET received_revision = revision;
    -- The highest revision of each night from each database that has an id.
    CREATE TABLE night_versions (
        station TEXT,
        night TEXT,
        database_id TEXT,
        revision INTEGER NOT NULL,
        PRIMARY KEY (station, night, database_id)
    ) WITHOUT ROWID;
    -- Each database that a station's health has named.
    CREATE TABLE databases (station TEXT, database_id TEXT, PRIMARY KEY (station, database_id));
    CREATE INDEX alerts_by_night ON alerts (station, night);
    -- From the latest health and status messages.
    ALTER TABLE stations ADD COLUMN name TEXT;
    ALTER TABLE stations ADD COLUMN latitude REAL;
    ALTER TABLE stations ADD COLUMN longitude REAL;
    ALTER TABLE stations ADD COLUMN temperature_history TEXT;
    ALTER TABLE stations ADD COLUMN offline_reason TEXT;
    ALTER TABLE stations ADD COLUMN sleeping_until_s REAL;
    -- Counts that no station has. `counts` is a JSON object by label or group.
    CREATE TABLE manual_counts (
        station TEXT,
        night TEXT,
        counts TEXT NOT NULL,
        author TEXT NOT NULL,
        entered_s REAL NOT NULL,
        note TEXT NOT NULL,
        PRIMARY KEY (station, night)
    ) WITHOUT ROWID;
    CREATE TABLE imported_counts (
        station TEXT,
        night TEXT,
        counts TEXT NOT NULL,
        PRIMARY KEY (station, night)
    ) WITHOUT ROWID;
    -- Separate from `stations`, whose rows are monitored.
    CREATE TABLE imported_stations (station TEXT PRIMARY KEY);
    CREATE VIEW known_stations AS SELECT station FROM stations UNION SELECT station FROM imported_stations;
    -- Derived from `nights` and the two tables of counts. `count_series.py` describes `cells`.
    CREATE TABLE count_series (
        station TEXT,
        year INTEGER,
        subject TEXT,
        cells BLOB NOT NULL,
        PRIMARY KEY (station, year, subject)
    );
    CREATE INDEX series_by_subject ON count_series (subject, year);
    CREATE TABLE temperatures (
        station TEXT,
        day TEXT,
        min_c REAL NOT NULL,
        mean_c REAL NOT NULL,
        max_c REAL NOT NULL,
        PRIMARY KEY (station, day)
    ) WITHOUT ROWID;
    CREATE INDEX temperatures_by_day ON temperatures (day, min_c, mean_c, max_c);
    CREATE INDEX open_alerts_by_night ON alerts (night) WHERE cleared IS NULL;
    -- The dashboard's logins.
    CREATE TABLE users (
        name TEXT PRIMARY KEY COLLATE NOCASE,
        role TEXT NOT NULL,
        password_hash TEXT NOT NULL UNIQUE
    );
    -- Why the station last refused its waiting reviews.
    ALTER TABLE stations ADD COLUMN review_error TEXT;
    -- The parts of the sample that each station is sending.
    CREATE TABLE sample_parts (
        station TEXT,
        sample TEXT,
        part INTEGER,
        text TEXT NOT NULL,
        PRIMARY KEY (station, sample, part)
    );
    -- `requested_revision`: the night's revision when an update of its sample was last requested.
    CREATE TABLE samples (
        station TEXT,
        night TEXT,
        revision INTEGER NOT NULL,
        requested_revision INTEGER NOT NULL DEFAULT -1,
        received_s REAL NOT NULL,
        size_bytes INTEGER NOT NULL,
        summary TEXT NOT NULL,
        plate_info TEXT,
        plate BLOB,
        PRIMARY KEY (station, night)
    );
    CREATE INDEX sample_revisions ON samples (station, night, revision, requested_revision, size_bytes);
    -- `ref` is SWEEP:INDEX. `annotation` is the station's, at the journal `position` of its database.
    CREATE TABLE sample_insects (
        station TEXT,
        ref TEXT,
        night TEXT NOT NULL,
        model_label TEXT NOT NULL,
        confidence REAL NOT NULL,
        counted INTEGER NOT NULL,
        annotation TEXT,
        database_id TEXT NOT NULL,
        position INTEGER NOT NULL,
        side_mm REAL NOT NULL,
        width_mm REAL NOT NULL,
        height_mm REAL NOT NULL,
        px_per_mm REAL,
        jpeg BLOB,
        PRIMARY KEY (station, ref)
    );
    CREATE INDEX sample_insects_by_night ON sample_insects (station, night);
    CREATE TABLE sample_requests (
        station TEXT,
        night TEXT,
        id TEXT NOT NULL,
        crop_count INTEGER NOT NULL,
        label TEXT NOT NULL,
        accepted_count INTEGER NOT NULL DEFAULT 0,
        retry_s REAL NOT NULL DEFAULT 0,
        error TEXT,
        PRIMARY KEY (station, night)
    );
    -- In this table and the next, `outcome` is NULL until the station's database `database_id` has answered.
    CREATE TABLE reviews (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        station TEXT NOT NULL,
        night TEXT NOT NULL,
        ref TEXT NOT NULL,
        label TEXT,
        expected TEXT,
        reviewer TEXT NOT NULL,
        created_s REAL NOT NULL,
        outcome TEXT,
        database_id TEXT
    );
    CREATE INDEX reviews_by_night ON reviews (station, night);
    CREATE INDEX reviews_by_insect ON reviews (station, ref);
    CREATE INDEX reviews_by_database ON reviews (station, database_id);
    CREATE INDEX pending_reviews ON reviews (station, night) WHERE outcome IS NULL;
    CREATE TABLE audit_starts (
        station TEXT,
        night TEXT,
        id TEXT,
        reviewer TEXT NOT NULL,
        created_s REAL NOT NULL,
        outcome TEXT,
        database_id TEXT,
        draw TEXT NOT NULL,
        PRIMARY KEY (station, night, id)
    );
    CREATE INDEX audit_starts_by_database ON audit_starts (station, database_id);
    CREATE INDEX pending_audit_starts ON audit_starts (station, night) WHERE outcome IS NULL;
    -- The labels and groups that are not built in, each with the station that first reported it.
    CREATE TABLE labels (
        name TEXT PRIMARY KEY,
        station TEXT NOT NULL,
        "group" TEXT NOT NULL,
        chinese_name TEXT,
        scientific_name TEXT
    );
    -- From each station's batches of reviews. The last three columns are of its latest complete batch.
    CREATE TABLE pool_stations (
        station TEXT PRIMARY KEY,
        page_digests TEXT NOT NULL,
        label_groups TEXT NOT NULL,
        review_digest TEXT,
        database_id TEXT,
        position INTEGER
    );
    -- The annotations that the stations store. `needs_crop`: the crop is still to be requested.
    CREATE TABLE pool_insects (
        station TEXT,
        ref TEXT,
        night TEXT NOT NULL,
        annotation TEXT,
        model_label TEXT,
        seen_s REAL NOT NULL,
        x_mm REAL NOT NULL,
        z_mm REAL NOT NULL,
        width_mm REAL NOT NULL,
        height_mm REAL NOT NULL,
        duplicate INTEGER NOT NULL,
        needs_crop INTEGER NOT NULL,
        PRIMARY KEY (station, ref)
    ) WITHOUT ROWID;
    CREATE INDEX missing_pool_crops ON pool_insects (station, night) WHERE needs_crop;
    CREATE TABLE pool_crops (
        station TEXT,
        ref TEXT,
        px_per_mm REAL NOT NULL,
        jpeg BLOB NOT NULL,
        PRIMARY KEY (station, ref)
    );
    CREATE TABLE pool_audits (
        station TEXT,
        night TEXT,
        model TEXT,
        draw TEXT NOT NULL,
        PRIMARY KEY (station, night, model)
    );
    -- The nights that were exported for training, on which no fine-tuned model is evaluated.
    CREATE TABLE training_nights (station TEXT, night TEXT, PRIMARY KEY (station, night)) WITHOUT ROWID;
    -- `record` is a `FleetStation`, from which the other columns derive.
    CREATE TABLE fleet_stations (
        station TEXT PRIMARY KEY,
        public_key TEXT,
        deployment TEXT,
        target_model TEXT,
        unsigned INTEGER NOT NULL,
        acknowledged INTEGER NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX fleet_stations_by_deployment ON fleet_stations (deployment);
    CREATE INDEX unsigned_fleet_stations ON fleet_stations (station) WHERE unsigned;
    -- `record` is a `Deployment`. `files` has the size and digest of each file of its bundle.
    CREATE TABLE deployments (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        record TEXT NOT NULL,
        files TEXT NOT NULL
    );
    """,
]
