#include <errno.h>
#include <getopt.h>
#include <grp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tool.h"

static struct passwd *look_up(const char *name) {
    char *login = strndup(name, strcspn(name, ":"));
    check(login ? 0 : -1, name);
    struct passwd *user = getpwnam(login);
    return user || !*login || login[strspn(login, "0123456789")] ? user : getpwuid(atol(login));
}

/* A copy, since the C library reuses its own. */
struct passwd *find_user(const char *name) {
    struct passwd *found = look_up(name), *user = malloc(sizeof *user);
    errno = ESRCH;
    check(found && user ? 0 : -1, name);
    *user = *found;
    user->pw_name = strdup(found->pw_name), user->pw_dir = strdup(found->pw_dir), user->pw_shell = strdup(found->pw_shell);
    return user;
}

static void append(const char *path, const char *name, const char *rest) {
    FILE *file = fopen(path, "a+");
    check(file ? 0 : -1, path);
    bool open_line = fseek(file, -1, SEEK_END) == 0 && getc(file) != '\n';
    fseek(file, 0, SEEK_END);
    fprintf(file, "%s%s:%s\n", open_line ? "\n" : "", name, rest);
    check(fclose(file), path);
}

void add_user(const char *name) {
    if (look_up(name)) return;
    errno = EINVAL;
    check(*name && strlen(name) <= 32 && *name != '.' && !strpbrk(name, ":/ \t\n") ? 0 : -1, name);
    char home[64], rest[128];
    unsigned id = 1000;
    while (getpwuid(id) || getgrgid(id)) id++;
    struct group *group = getgrnam(name);
    unsigned gid = group ? group->gr_gid : id;
    bool is_root = !strcmp(name, "root");
    if (is_root) id = gid = 0;
    snprintf(home, sizeof home, "%s/%s", is_root ? "" : "/home", name);

    mkdir("/etc", 0755);
    mkdir("/home", 0755);
    if (mkdir(home, 0755) < 0 && errno != EEXIST) check(-1, home);
    check(chown(home, id, gid), home);
    snprintf(rest, sizeof rest, "x:%u:", gid);
    if (!group) append("/etc/group", name, rest);
    snprintf(rest, sizeof rest, "x:%u:%u::%s:%s", id, gid, home, access("/bin/bash", X_OK) ? "/bin/sh" : "/bin/bash");
    append("/etc/passwd", name, rest);
    if (access("/etc/shadow", F_OK) == 0) append("/etc/shadow", name, "*:::::::");
}

static _Noreturn void refuse(const char *what, const char *why) {
    fprintf(stderr, "sudo: %s: %s\n", what, why);
    exit(1);
}

static bool survives(const char *variable, const char *wanted) {
    size_t size = strcspn(variable, "=");
    for (const char *at = wanted; *at; at += strcspn(at, ","), at += *at == ',')
        if (strcspn(at, ",") == size && !strncmp(at, variable, size)) return true;
    return !strncmp(variable, "LC_", 3);
}

/* The part of sudo that scripts use, for images that have none. Only root and `user` may call it. */
void sudo(int argc, char **argv) {
    static const struct option names[] = {
        {"user", required_argument, NULL, 'u'}, {"preserve-env", optional_argument, NULL, 'E'},
        {"login", no_argument, NULL, 'i'},      {"shell", no_argument, NULL, 's'},
        {"set-home", no_argument, NULL, 'H'},   {"non-interactive", no_argument, NULL, 'n'},
        {"stdin", no_argument, NULL, 'S'},      {"validate", no_argument, NULL, 'v'}, {0}};
    const char *name = "root", *wanted = "";
    bool keep_all = false, login = false, shell = false, idle = false;
    for (int option; (option = getopt_long(argc, argv, "+u:p:EisHnSvkK", names, NULL)) != -1;) {
        if (option == '?') refuse("usage", "sudo [-u USER] [-E] [-i|-s] [NAME=VALUE ...] COMMAND. For more, install sudo");
        if (option == 'u') name = optarg + (*optarg == '#');
        if (option == 'E' && optarg) wanted = optarg;
        keep_all |= option == 'E' && !optarg;
        login |= option == 'i', shell |= option == 'i' || option == 's', idle |= strchr("vkK", option) != NULL;
    }
    struct passwd *found = getpwuid(getuid());
    char *caller = strdup(found ? found->pw_name : "?"), uid[16], gid[16];
    if (!caller || (getuid() && strcmp(caller, "user"))) refuse(caller ? caller : "?", "this user may not run sudo");
    if (!look_up(name)) refuse(name, "unknown user");
    struct passwd *user = find_user(name);
    snprintf(uid, sizeof uid, "%u", getuid());
    snprintf(gid, sizeof gid, "%u", getgid());
    /* EPERM: a namespace with a single id forbids setgroups. */
    if (initgroups(user->pw_name, user->pw_gid) < 0 && errno != EPERM) refuse(name, strerror(errno));
    if (setgid(user->pw_gid) < 0 || setuid(user->pw_uid) < 0) refuse(name, strerror(errno));

    char **kept = environ;
    for (char **each = environ; *each; each++)
        if (keep_all || survives(*each, "PATH,TERM,LANG,TZ,DISPLAY") || survives(*each, wanted)) *kept++ = *each;
    *kept = NULL;
    const char *set[][2] = {{"HOME", user->pw_dir}, {"USER", user->pw_name}, {"LOGNAME", user->pw_name},
                            {"SHELL", user->pw_shell}, {"SUDO_USER", caller}, {"SUDO_UID", uid}, {"SUDO_GID", gid}};
    for (size_t i = 0; i < sizeof set / sizeof *set; i++) setenv(set[i][0], set[i][1], 1);
    for (argv += optind, argc -= optind; *argv && **argv != '/' && strchr(*argv, '='); argc--) putenv(*argv++);

    if (login && chdir(user->pw_dir) < 0) refuse(user->pw_dir, strerror(errno));
    if (shell) {
        char **words = calloc(argc + 5, sizeof *words);
        if (!words) refuse("calloc", strerror(errno));
        words[0] = login ? "-sh" : user->pw_shell;
        if (argc) words[1] = "-c", words[2] = "\"$@\"", words[3] = user->pw_shell;
        memcpy(words + 4, argv, argc * sizeof *argv);
        execv(user->pw_shell, words);
        refuse(user->pw_shell, strerror(errno));
    }
    if (!argc && idle) exit(0);
    if (!argc) refuse("usage", "give a command");
    execvp(*argv, argv);
    refuse(*argv, errno == ENOENT ? "command not found" : strerror(errno));
}
