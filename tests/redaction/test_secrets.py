"""What is redacted and what is left alone. Every secret here is made up, and the cases are model-written."""

import random
import string

import pytest

from uncompact import REDACTED, redact, redact_answer

# Joined here, so that no scanner takes this file for a leak.
WORD, NUMBERED, MIXED = "marzi" + "pan", "otter" + "77", "Blue#" + "Kettle9"
RANDOM = "u7Rk2PzQ" + "x9Lm4VbT" + "c8Nw3HdY" + "f6Gj"
HEX = "9f8e7d6c" + "5b4a3f21" + "0e9d8c7b" + "6a5f4e3d"
UUID = "123e4567-e89b-42d3-" + "a456-426614174000"
PEM = "-----BEGIN RSA PRIVATE" + " KEY-----"

PLACES = {
    WORD: [
        "export DB_PASSWORD={}",
        "PGPASSWORD={} psql -h db",
        "SMTP_PASS={}",
        "DB_PASSWORDS={}",
        "DB_PASSWORD_PROD={}",
        "JWT_SECRET={}",
        "password: {}",
        "db:\r\n  password: {}\r\n  port: 5432",
        "[client]\npassword = {}\nhost = db",
        "spring.datasource.password={}",
        "Server=db;User Id=sa;Password={};Encrypt=true",
        "the password is {}",
        "The wifi password is {}, and the network is Guest.",
        "the password for the staging box is {} if you need it",
        'I set the password to "{}" yesterday',
        "**Password:** {}",
        "my pw is {} btw",
        "password (staging): {}",
        "username admin and password {}",
        'connection.setPassword("{}");',
        "ALTER USER bob IDENTIFIED BY '{}';",
        "run it with --password {} today",
        "--db-password={}",
        '{{"client_secret": "{}"}}',
        "connect(user='bob', password='{}')",
        "$config['password'] = '{}';",
        ":password => '{}'",
        "define('DB_PASSWORD', '{}');",
        'dbPassword      = "{}"',
        'const dbPassword string = "{}"',
        'const apiKey: string = "{}";',
        'const PASSWORD: &str = "{}";',
        "- name: DB_PASSWORD\n  value: {}",
        '{{"name": "DB_PASSWORD", "value": "{}"}}',
        '<add key="DbPassword" value="{}" />',
        "<password>{}</password>",
        "CREATE USER app WITH PASSWORD '{}';",
        "redis://:{}@cache.example",
        "postgres://me@corp:{}@db.example/shop",
        "app:{}@tcp(db:3306)/shop",
        "https://api.example/v1?user=1&access_token={}&page=2",
        "curl -u admin:{} localhost",
        "mysql -u root -p{} shop",
        "sshpass -p {} ssh box",
        "redis-cli -h cache -a {} ping",
        "curl -H 'Authorization: Bearer {}'",
        "Das Passwort ist {}.",
        "la contraseña es {}",
        "пароль: {}",
        "密码是{}",
        "process.env.DB_PASSWORD || '{}'",
        "requirepass {}",
        "| User | Password |\n|---|---|\n| bob | {} |",
        "User | Password | Host\r\n:- | :- | :-\r\nbob | none | a\r\neve | `{}` | b",
        "| Host | heron |\n| Password | {} |",
        "docker login -u bob -p {} registry.example",
        "echo {} | docker login ghcr.io -u bob --password-stdin",
        "docker login -u bob --password-stdin <<< {}",
        "printf '%s' '{}' | npx wrangler secret put STRIPE",
        "gh secret set DEPLOY -b {}",
        "sqlplus -S scott/{}@orcl",
        "unzip -o a.zip -d out -P {}",
        "unzip -qP {} a.zip",
        "smbclient //nas/share -U bob%{}",
        "smbclient //nas/share {} -U bob",
    ],
    NUMBERED: [
        "user bob, password {} on staging",
        "pw for the router: {}",
        "user: bob pass: {}",
        "GITHUB_TOKEN={}",
        "log in with admin/{}",
        "| Password | {} |",
        "machine example.org login bob password {}",
        "I changed the password to {} this morning",
        "パスワードは{}です",
        "le mot de passe est {}",
    ],
    MIXED: [
        "sign in with root / {} and look",
        "creds are admin:{}",
        "{} is the admin password",
        "use {} as the password",
        "the password should now be {}",
        "Password:\n\n{}",
        "WIFI_KEY={}",
        "İİİ şifre: {}",
        "비밀번호는 {} 입니다",
    ],
    HEX: [
        "X-Api-Key: {}",
        "try the token {} instead",
        "my Datadog key, which is new, is {}",
        "MAPS_KEY={}",
        "API_KEYS={}",
        "Cookie: session={}",
        "https://{}@git.example/repo.git",
        "here is the secret:\n{}",
        "gh auth login --token {}",
    ],
    UUID: ["HEROKU_API_KEY={}", "the api key is {}"],
    RANDOM: ["{}", "try acme_live_{} now", "キーは{}です", "https://files.example/a?sig={}", '"line\\n{}"'],
    "p@ss" + "w0rd": ["mysql://admin:{}@db.example/shop", "login is bob / {}"],
    "k(9Lm" + "#x2.ab": ["DB_PASSWORD={}"],
    "Qz[4t" + "Rw8n": ["DB_PASSWORD={}"],
    "a@b/cd" + "+ef/gh": ["amqp://app:{}@mq.example/jobs"],
    "$ecret" + "Sauce42": ["DB_PASSWORD={}"],
    "4821" + "9034": ["passcode: {}", "the PIN is {}"],
    "maple tiger " + "violin cloud": [
        "the passphrase is {}.",
        "the passphrase is now {}",
        "seed phrase:{},keep it safe",
        'password = "{}"',
        "password: {}",
        "the password is {}, and the host is heron",
        "DB_PASSWORD={}",
        "docker login -u bob -p '{}'",
    ],
    "Winter Garden " + "2024!": ["password: {}"],
    "Blue#Kettle9 " + "Otter#77": ["the password is {}"],
    "butter" + "fly": ["| User | Password |\n|---|---|\n| bob | {} |"],
    "Hunter2024" + ".xyz": ["DB_PASSWORD={}", 'password: "{}"'],
    "ASIA" + "QWERTYUIOPASDFGH": ["{}"],
    "AIza" + "SyDqWxKpLmNbVcXzRtYuHgFdSaQwErTyUiO": ["{}"],
    "sk-ant-" + "api03-Abc123Def456": ["use {}"],
    "AKIA" + "ABCDEFGHIJKLMNOP": ["our id is {} in production"],
    "xoxb-" + "1234-5678-abcdefgh": ["slack wants {}"],
    "eyJhbGciOiJIUzI1NiJ9." + "eyJzdWIiOiIxIn0.c2lnbmF0dXJl": ["here {}"],
    "MIIEowIBAAKC" + "AQEA0Z3VS5JJ": [PEM + "\n{}\n" + PEM.replace("BEGIN", "END"), PEM + "\n{}"],
    "Nimbus-4482": ["The password for the admin user on staging is {}", "The password I set up yesterday is {}."],
    "Otter#" + "Creek77": [
        "the demo account is sam / {}",
        "my pasword is {}",
        "log in with **{}**",
        "la contraseña del servidor es {}",
    ],
    "wqpz hkre " + "mbxd tlva": ["Gmail app password: {}", "GMAIL_APP_PASSWORD='{}'"],
    "#48213": ["DB_PASSWORD={}", "the password is {}", 'password: "{}"'],
    "a1" * 400: ["token={} and more"],
}
SECRETS = [(place, secret) for secret, places in PLACES.items() for place in places]

ORDINARY = """\
revert 4f9d2c7e1b8a6d3f5c0e9b7a2d4f6c8e1a3b5d7f please, it broke the token refresh
The password for the admin user that the fixture makes is irrelevant.
The primary key is tenant_id+order_no.
**Done in PR #81.** Now **M2** is the credential helper
my account is JohnDoe99 on GitHub
Use the key Ctrl+Shift+P
the password bug came in with 4f9d2c7e1b
the login for 123e4567-e89b-42d3-a456-426614174000 is stuck
see /srv/app/secrets/token_store.py:42 and https://example.org:8443/a@b
set max_tokens=2000, TOKEN_FILE=/run/token and PWD=/home/me
the password for the admin is stored in vault2, and login / logout both fail
pwd: /home/me2 and the password for it is config2/secret.txt
API_KEY=$API_KEY and token = self.token or get_token()
the token is expired, so the password reset fails on task-runner-v2-staging
Never set SKIP_AUTH=true outside tests.
Always keep PARTITION_KEY=tenant_id and CACHE_KEY=users_v2.
Keep PASSWORD_MIN_LENGTH=12 and PASSWORD_HASHER=argon2id.
The password is required.
The password is never logged.
Make sure the password is hashed, and that the API key is optional.
Password: at least 12 characters
Passwords: use bcrypt
Hash the password with Argon2id, not SHA256.
Store the token in localStorage under auth_token_v2.
Set the password to null when the user signs in with OAuth2.
password: z.string().min(8)
password: Optional[str] = None
def login(user: str, password: str) -> Token:
connect(user=user, password=password)
password = request.form["password"]
password: ${{ secrets.DB_PASSWORD }}
DB_PASSWORD=<your password>
OPENAI_API_KEY=your-key-here
OPENAI_API_KEY=sk-...
postgres://app:${DB_PASSWORD}@db/shop
Send it as Authorization: Bearer <token>
secretName: tls-cert-2024
fields = ["password", "email"]
<input type="password" name="password" />
errors = {"password": "This field is required"}
The primary key is order_id, and the sort key is createdAt.
<li key={item.id}>
Press the key F12, then pass --verbose.
First pass: lint. Second pass: tests.
All tests pass on Python3.12 and Node20.
docker run -u 1000:1000 -p 8080:80 mongo
mysql -u root -p shop
mysql -h db -port 3306
open http://localhost:5173/@vite/client
docker login and then docker run -p 8080 app
Use the --password flag only in CI, or pass 'ignore'.
Rename convertIPv4MappedIPv6ToIPv4.
Use --password-stdin, never --password on the command line.
The login page breaks in LoginFormV2 on iPhone15.
Log in as bob2@example.org and check the page.
Rename getUserByIdV2AndValidateOAuth2Token to something short.
The call toolu_01A9xK2mV9pL4wN7rT5yB3cD failed.
Open https://docs.example/document/d/1aB9xK2mV9pL4wN7rT5yB3cD6fH1jS0aE/edit
"integrity": "sha512-9xK2mV9pL4wN7rT5yB3cD6fH1jS0aE9xK2mV9pL4wN7rT5yB=="
The folder id is 1aB9xK2mV9pL4wN7rT5yB3cD6fH1jS0aE
SyntaxError: Unexpected token '<'
Das Passwort ist nicht gespeichert worden.
パスワードはログに出さないでください
密码不能为空
PASSWORD=settings.password MAX_TOKENS=200000 SORT_KEYS=created_at
fn sign(private_key: &[u8], secret: &mut Vec<u8>, token: &'a str)
The password is shared across three services.
The password is checked server side.
The password is written twice per request.
Use "password" or "passphrase" as the label.
echo "starting tests" | tee login.log
unzip -p a.zip README
""".splitlines()
ORDINARY.append("| User | Password | Host |\n|---|---|---|\n| bob | see the vault | heron |")


@pytest.mark.parametrize(("place", "secret"), SECRETS, ids=[place for place, _ in SECRETS])
def test_a_secret_is_redacted_once_and_for_all(place, secret):
    redacted = redact(place.format(secret))
    assert REDACTED in redacted and secret[:5] not in redacted and secret[-5:] not in redacted
    assert redact(redacted) == redacted


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    ("place", "secret"),
    [
        ("Use Password={};Port=1 now", WORD),
        ("?api_key={}&page=2", HEX),
        ("(the password is {}).", MIXED),
        ("DB_PASSWORD={} npm run migrate", NUMBERED),
        ("PGPASSWORD={} psql shop", WORD),
        ("password: {} never print passwords", NUMBERED),
        ("密码: {} 不要提交到仓库", NUMBERED),
        ("pytest --db-password={} tests unit", NUMBERED),
        ("| User | Password | Host |\n|-|-|-|\n| bob2024 | {} | heron |\n| eve | see the vault | crane |", WORD),
    ],
)
def test_only_the_value_goes(place, secret):
    assert redact(place.format(secret)) == place.format(REDACTED)


def test_nearly_every_random_key_is_found_without_a_name():
    draw = random.Random(0)
    keys = ["".join(draw.choices(string.ascii_letters + string.digits, k=40)) for _ in range(500)]
    assert sum(redact(f"use {key} now") == f"use {REDACTED} now" for key in keys) >= 475


def test_redacting_twice_changes_nothing_in_any_mixture():
    draw = random.Random(0)
    texts = [place.format(secret) for place, secret in SECRETS] + ORDINARY
    for _ in range(2000):
        once = redact(draw.choice([" ", "\n", ", "]).join(draw.sample(texts, 3)))
        assert redact(once) == once


@pytest.mark.parametrize(
    ("question", "answer", "secret"),
    [
        ("What is the database password?", "{}", WORD),
        ("I ran the migration. " * 200 + "Please paste the sudo password. I will not keep it.", "it's {}.", WORD),
        ("Which password should I use for staging?", "`{}`", WORD),
        ("Wie lautet das Passwort für die Datenbank?", "{}", WORD),
        ("パスワードを教えてください。", "{}", WORD),
        ("What's the value of DB_PASSWORD?", "{} but do not commit it", NUMBERED),
        ("I need your API token to go on.", "{}", HEX),
        ("Can you send the API key?", "sure, here: {}", UUID),
        ("What are the credentials?", "admin / {}", MIXED),
        ("The password was refused.", "try {}", MIXED),
        ("Send me your user and pass.", "{}", NUMBERED),
        ("What is the admin pass for the router?", "{}", NUMBERED),
    ],
    ids=range(12),
)
def test_a_secret_given_as_an_answer_is_redacted(question, answer, secret):
    assert redact(answer.format(secret)) == answer.format(secret)
    assert redact_answer(question, answer.format(secret)) == answer.format(REDACTED)
    assert redact_answer(question, answer.format(REDACTED)) == answer.format(REDACTED)


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("What is the database password?", "skip"),
        ("What is the database password?", "It is in .env, never print it."),
        ("Which password library do you prefer?", "passlib"),
        ("Where should I keep the password?", "Keychain"),
        ("Should I reset the password?", "definitely"),
        ("Which API key should I use?", "staging"),
        ("What is the primary key?", "order_id"),
        ("Which branch?", "release2"),
        ("All tests pass.", "73e26a3e28002a1a0b4e0b39e6ef5b70591b6871"),
        ("Do the tests pass for you?", "Revert 73e26a3e2800 now."),
        ("The token was refused.", "Revert 73e26a3e2800 now."),
        ("", "hello"),
    ],
)
def test_other_answers_are_left_alone(question, answer):
    assert redact_answer(question, answer) == answer
